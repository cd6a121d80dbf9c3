"""A folder that loads as it is, from rank files or from an export whose keys are misnamed.

`source` finds and reads the weights, and `beside` the configs. `adapters` or `models` then makes a
`plan` of the folder, which `writing` carries out inside a `draft`. `steps` puts them in order.
"""
