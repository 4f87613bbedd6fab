"""Networks that compute on whole numbers, and how a float network becomes one."""
