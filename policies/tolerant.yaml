# Lets settings such as TF32 change result bits. Floating-point numbers in JSON, CSV, NumPy and text outputs must
# agree within rtol 1e-3 and atol 1e-5; counts, structure and all other files must stay the same. Live levers may
# move each call's results by 1% of their norm.
version: 1
numerics: tolerant
