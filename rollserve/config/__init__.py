"""Turns files, variables and flags into typed settings that know their source. Imports no model code."""
