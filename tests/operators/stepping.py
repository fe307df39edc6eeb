"""Running a task as the owner does, with other work between its steps."""


def run_with(task, between_steps):
    outcome = None
    while True:
        try:
            work = task.send(outcome)
        except StopIteration as end:
            return end.value
        outcome = work and work()
        between_steps()
