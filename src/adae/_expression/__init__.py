"""From a fitted model back to the genes."""
