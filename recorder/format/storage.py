"""Tables that other tables point into."""

from .schema import PROCESS, table

LOST_ROWS = "journal"
"""The `probe` of a row of `gaps` which says that rows of any table are missing."""

TABLES = (
    table("text_bytes", "The UTF-8 bytes of all texts, end to end.", ("byte", "u1", "One byte.")),
    table(
        "texts",
        "A `text` column holds a row number of this table. Row 0 is the empty text.",
        ("end", "i8", "Where the text ends in `text_bytes`. It starts where the one before ends."),
    ),
    table(
        "stacks",
        "A `stack` column holds the row number of the innermost frame. Row 0 is the empty stack.",
        ("caller", "stack", "The rest of the stack; always an earlier row."),
        ("file", "text", "Source file."),
        ("line", "i4", "Line in it."),
        ("function", "text", "Function name."),
        ("user", "i1", "1 for the user's own code, 0 for a library's."),
    ),
)

POSITIONS = table(
    "positions",
    "In a live file: how much of each journal it holds. The last row of a process counts.",
    PROCESS,
    ("opened", "i8", "With `pid`, the name of its journal."),
    ("pid", "i8", "Its process id."),
    ("segment", "i8", "The number of a segment file."),
    ("offset", "i8", "The bytes of that segment that are in the tables."),
)
