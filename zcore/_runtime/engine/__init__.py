"""The engine: `launch` starts it, `wiring` builds its layers, and `handle` is what the user holds."""
