"""Small helpers that every other package may import. They depend only on the standard library.

The modules are independent, so read the one that you need:

- `errors`: the error that makes a command exit with status 2.
- `limits`: bounds on the size and nesting of input files.
- `log_file`: logs of bounded size.
- `polling`: waiting for a condition, with a deadline.
- `sizes`: parsing and formatting of byte sizes.
- `text`: cleaning and wrapping text for terminals and reports.

`sizes` and `text` are copied into `doctor --script`, so they have to stay valid Python 3.8.
"""
