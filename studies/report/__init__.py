"""An output folder as figures, tables and one page."""
