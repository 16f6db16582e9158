"""Import and export of other tools' formats: BIF and UAI in both directions, and O3PRM for import only."""
