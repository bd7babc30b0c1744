def no_region(function):
    """The survey passes over such a name. It would not see the calls inside a function that is being followed."""
    function.__code__ = function.__code__.replace(co_name=f"<{function.__name__}>")
    return function
