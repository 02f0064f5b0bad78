"""From files, variables and flags to typed settings that remember where they came from. Imports no model code."""
