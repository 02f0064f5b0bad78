"""The process that serves HTTP and supervises the workers. It never imports torch."""
