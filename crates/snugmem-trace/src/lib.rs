//! Reads allocation traces and replays them.
