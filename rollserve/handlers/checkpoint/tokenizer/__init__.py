"""Tokenizes and renders chats as transformers 5 does, without importing it."""
