"""All that prediction needs. Imports neither scikit-learn nor training code."""
