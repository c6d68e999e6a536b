"""Prompt lookup and assistants."""
