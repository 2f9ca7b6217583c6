"""The worker: connects to the coordinator, and runs tasks on its site's data.

A worker is three kinds of process. The main process (`service`) talks to the coordinator and keeps
track of tasks. The fork server (`forkserver`) has the numeric libraries imported, and forks a
process for each task (`task`).
"""
