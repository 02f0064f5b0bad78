"""Request and response bodies, as both processes read and write them. Only workers import `arrays` and `media`."""
