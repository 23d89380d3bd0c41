"""What each step of reading a pickle is charged against its `Budget`.

A unit is a fraction of a microsecond, or a few dozen bytes. A step that is done once for each item of something,
and takes no memory, costs one unit an item and has no name here.
"""

# The machine.
OPCODE = 2  # one turn of its loop
RARE_OPCODE = 2  # on top of that, for one that is found by a second chain of tests
MARK = 6  # an opcode that takes all the items above a mark
MEMO_SLOT = 6  # an entry in a dict, which also keeps its object alive
GLOBAL = 16  # a dotted name, which is noted and looked up
CALL = 12  # finding the constructor, or making an `Opaque`
ORIGIN = 4  # on top of that, for the tuple in which an `Opaque` notes the call
BUILD = 20  # turning an object and its state into a value
LOOKUP = 20  # finding a storage, or a piece of a tensor, by its key

# Python's values.
OBJECT = 10  # a small tuple, list, dict or value of the standard library
SET = 12  # even an empty one has a table
DEQUE = 20  # even an empty one has a block of 64 slots
PATH = 20  # pathlib parses in Python
KEY = 6  # hashing a key that is not text, and noting its hash
ITEM = 2  # a member of a set, or a size that is checked
ENTRY = 3  # a pair of a dict, or a part of a path

# Tensors and arrays.
RECORD = 40  # checking a shape and strides, and making the record
AXIS = 4  # on top of that, for each axis
ATTRIBUTE = 4  # of a tensor: it is copied for every tensor that is given it
DTYPE = 40  # numpy makes, hashes or prints one
FIELD = 8  # of a structured dtype
DTYPE_CHAR = 4  # of the description of a dtype that serves as a key, which numpy compares in full
STORAGE_VIEW = 50  # a record and a blob, in a tar
TABLE_ROW = 80  # a storage or tensor in a tar, which has a pickle of its own
FILE = 100  # looking for a file that the pickle names
EMBEDDED_FILE = 200  # a storage that is a whole legacy file, of five pickles
ARCHIVE = 600  # a value that is a whole zip

# Long strings are charged by their length. One unit pays for so many bytes or characters.
COPIED_BYTES_PER_UNIT = 2  # encoded or copied, and then kept
PARSED_BYTES_PER_UNIT = 4  # of the pickle itself
SCANNED_BYTES_PER_UNIT = 8  # compared or searched
PATH_CHARS_PER_UNIT = 16  # of the name of a file or a piece
HASHED_CHARS_PER_UNIT = 64  # of a key that is text, whose hash Python keeps
