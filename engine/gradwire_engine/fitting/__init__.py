"""Fits a model that is written as text to columns of data, and reports the statistics.

| Module | Job |
|---|---|
| `schemas` | The options and the reports. The client imports this and `roles`, which load no compiler |
| `statements` | Splits the text into statements, and points errors back into it |
| `densities` | The distributions that may stand to the right of `~` |
| `roles` | Decides which names are columns and which are parameters, and checks the model as a whole |
| `model_graph` | Writes the model as an ordinary graph |
| `parameters`, `validation` | Read the starts and the bounds, and refuse what cannot be fitted |
| `starts` | Searches for the missing starts, on fewer rows or groups if there are many |
| `candidates`, `scales` | Draw starting values that suit the formula and the data |
| `population` | Improves many starting values at once |
| `estimation` | Finds the best fit and its rivals, with the solvers of `least_squares` and `minimize` |
| `profiles` | Confidence intervals by profile likelihood |
| `predictions` | Bands at new rows, and the curves for a plot |
| `report` | Runs a fit, and collects its report |
| `posterior` | Samples the posterior instead, and collects that report |
"""
