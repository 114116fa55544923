"""Fitting the global base model: boosted trees and a linear term, each validated on a held-out fold."""
