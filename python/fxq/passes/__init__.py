"""The steps from a captured graph to an int8 one: match, fold, plan, observe, lower."""
