"""What scripts import from Multi Model Server, on which both toolkits ran."""
