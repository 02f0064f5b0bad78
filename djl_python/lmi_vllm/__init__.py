"""The modules of DJL's async mode."""
