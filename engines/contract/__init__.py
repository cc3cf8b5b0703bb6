"""What a back end is given, and what it owes: operations, plans, entries and number formats."""
