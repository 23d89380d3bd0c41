"""The prices that reading a pickle pays from its `Budget`.

A unit is a fraction of a microsecond, or a few dozen bytes. A step that is done once for each item of something,
and takes no memory, costs one unit an item and has no name here.
"""

STEP = 2  # an opcode, a member of a set, or a size that is checked
ENTRY = 6  # a memo slot, key, attribute, field, axis or part of a path
OBJECT = 12  # a small container, a value of the standard library, or an `Opaque`
CALL = 20  # Python code that looks up a name or a storage, or makes a larger value
RECORD = 40  # checking a shape and strides and making the record; or making a numpy dtype
FILE = 200  # looking for a file, or starting to read one that is embedded

# Long strings are charged by their length. One unit pays for so many bytes or characters.
COPIED_BYTES_PER_UNIT = 2  # encoded or copied, and then kept
SCANNED_BYTES_PER_UNIT = 8  # compared or searched
