"""Where the time goes: the recording, which needs only the standard library, and the diagnosis."""
