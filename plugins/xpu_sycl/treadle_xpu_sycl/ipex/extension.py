"""The one import of the extension. The probe has checked its version by now."""

import intel_extension_for_pytorch as ipex

__all__ = ["ipex"]
