"""Request bodies. A field that is not understood is refused, since ignoring it could mislead."""
