"""Who runs next, and in which memory. Integers only: no tensor is touched here."""
