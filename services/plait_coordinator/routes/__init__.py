"""The REST routes. They only translate, and all are `async`, so they run on the store's thread."""
