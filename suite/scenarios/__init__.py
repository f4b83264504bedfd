"""Every scenario, written once as data. Each module is one family of cases."""
