from concurrent.futures import ThreadPoolExecutor

PATIENCE = 60  # seconds. Only a test that is failing waits this long


def in_threads(*functions):
    """Run each function in a thread of its own, all at once, and return their results."""
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result(PATIENCE) for future in [pool.submit(function) for function in functions]]
