"""The REST routes. All are `async`, so that they use the store from the event loop's thread."""
