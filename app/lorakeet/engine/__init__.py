"""The engine: its process, its step loop, and the handle that the HTTP process holds."""
