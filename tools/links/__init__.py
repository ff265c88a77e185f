"""The simulation behind tools/project-links. Times are in microseconds.

reports.py reads the kernels' times, and traffic.py counts what a routing sends. hardware.py has the
queues that both pass through, in the order that round_trip.py and deep_ep.py give. job.py takes
the mean over routings. published.py is only shown beside the results.
"""
