"""DJL's conventions for user code: finds a model's handler and formatters, and runs them as a service."""
