"""Opens each kind of file as a `Source`: its pyramid levels and what it says of itself."""
