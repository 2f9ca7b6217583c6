"""The sizes past which reading is refused."""

MAX_COLUMNS = 20_000
MAX_SPARSE_COLUMNS = 4_000_000
MAX_LEVELS = 10_000
MAX_FILES = 10_000
MAX_FILES_AS_ROWS = 200_000
MAX_LINE_BYTES = 4 << 20
MAX_TEXT_BYTES = 4 << 30
# From this size, compiled loops save more time than it takes to load them.
LARGE_FILE_BYTES = 128 << 20
