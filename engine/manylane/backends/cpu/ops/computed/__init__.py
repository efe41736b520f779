"""Products whose two operands are both computed."""
