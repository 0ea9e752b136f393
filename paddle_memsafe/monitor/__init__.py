"""Watches a run: samples memory, analyses it, and writes the record.

| Job | In the script | In the supervisor |
|---|---|---|
| Sampling | `StepSampler`, `SystemSampler` | `SystemSampler` |
| Analysis | `StepAnalyzer`, `postmortem` | `TimelineAnalyzer`, `postmortem` |
| Writing | `Journal` | `Journal` |
| Running those | `Recorder` | `SupervisorRecorder` |

The processes of a run send each other `messages` through a `Channel`.
"""
