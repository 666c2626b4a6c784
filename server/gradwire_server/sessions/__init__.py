"""What a session does, with no word of HTTP."""
