"""What stands for the release is never edited. If a pin fails, mend the product, not the pin."""

import hashlib

import pytest

from tests.released.surface import HERE

DIGESTS = {
    "plugin/*.py": "29a96bcd07f761913a7c62cfc76c42adeba56f004eab1db016a426afbf4a14cc",
    "plugin/*.toml": "b2fc0b77d43f625ea4e77b50bdc5b38d9fa39c066a640518e2c95e7c3b7a83e0",
    "models/*/*": "49e0b1918a4962defb94b7c0980998d711627592c99df4afdf2ac955e091bce3",
    "*.json": "8ccdc430218f6cf89c1612064adc77470fd955f8c5f54a24e69c25448eca11b9",
}


def digest(pattern):
    total = hashlib.sha256()
    for path in sorted(HERE.glob(pattern)):
        total.update(path.relative_to(HERE).as_posix().encode() + path.read_bytes())
    return total.hexdigest()


@pytest.mark.parametrize("pattern", DIGESTS)
def test_the_files_are_as_they_were_made(pattern):
    assert digest(pattern) == DIGESTS[pattern]
