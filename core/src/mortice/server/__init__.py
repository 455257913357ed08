"""The front process: supervision of the engine, text in and out, and the HTTP dialects."""
