"""Tests of the HTML report in browsers. They form a package so that they share one process for each engine."""
