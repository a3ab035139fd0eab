"""Tables, charts, pictures and text, made from what the monitor has read."""
