"""Names that have moved to files of their own. Import them from there."""

from lazyckpt._index.encodings.cast import Cast, as_type
from lazyckpt._index.encodings.quantized import PackedBits, Quantized
from lazyckpt._index.encodings.sign_bits import SignBits
from lazyckpt._index.encodings.unreadable import Meta, Unreadable, unreadable

__all__ = ["Cast", "Meta", "PackedBits", "Quantized", "SignBits", "Unreadable", "as_type", "unreadable"]
