//! A pool's settings.

/// Settings for a pool. The defaults suit most jobs.
///
/// ```
/// let config = snugmem::Config::new().limit(16 << 30);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    pub(super) limit: Option<u64>,
    pub(super) page_size: Option<u64>,
}

impl Config {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most bytes that the pool may hold. By default it may fill the device.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// The size of the paged pool's large pages: a multiple of the device's granularity.
    ///
    /// Smaller pages waste less and cost more driver calls. By default the size follows the
    /// limit, up to 20 MiB.
    pub fn page_size(mut self, bytes: u64) -> Self {
        self.page_size = Some(bytes);
        self
    }
}
