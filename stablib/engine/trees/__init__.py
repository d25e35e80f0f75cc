"""Exact distances for decision trees and their ensembles, by mixed-integer programming."""
