"""How large a configuration may be. docs/configuration.md lists these."""

MAX_FILE_BYTES = 1 << 20
# Levels of YAML, and values once aliases are expanded.
MAX_DOCUMENT_DEPTH = 48
MAX_DOCUMENT_VALUES = 50_000

MAX_TABLES = 1000
MAX_WEIGHTS = 64
MAX_NAME_LENGTH = 200
# Each level of a signature is three levels of a protobuf message, which may have 100.
MAX_NEST_DEPTH = 16
MAX_LEAVES = 4096
MAX_LEAVES_OF_ALL_TABLES = 50_000
MAX_DIMENSIONS = 16
MAX_ITEM_BYTES = 1 << 30
MAX_TEXT_BYTES = 16 << 20
# The limit of libjpeg.
MAX_IMAGE_SIDE = 65_500

# Reverb counts rows and uses in 32 bits, and its Python binding takes a table's size in 32 too.
MAX_INT32 = 2**31 - 1
