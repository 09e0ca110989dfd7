"""Stated limits on input. Each is far above real use, and input past it is refused."""

LINE_BYTES = 4 << 20
COLUMNS = 20_000
LEVELS = 5_000_000
DEFAULT_LEVELS = 1000  # text with more is a feature only if it is named
ONLINE_TERMS = 1_000_000
FILE_ROWS = 999_999_999
FORMULA_CHARACTERS = 20_000
FORMULA_TERMS = 5_000
EXPRESSION_NODES = 2_000
EXPRESSION_DEPTH = 100
SPREADSHEET_BYTES = 256 << 20
MAGNITUDE = 1e100
BAD_ROWS_WRITTEN = 100_000
