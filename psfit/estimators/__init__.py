"""scikit-learn estimators, over a core (`settings`, `training`) that does not import it."""
