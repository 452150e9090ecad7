//! The lists in `RSOCKET_PORTS` and `RSOCKET_PROGRAMS`, which select what is accelerated.

use std::ops::RangeInclusive;

use wildmatch::WildMatch;

use super::text::words;

pub(super) const EVERYTHING: &str = "*";

/// Inclusions and exclusions. An exclusion always wins, and no inclusions means everything else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter<T> {
    included: Vec<T>,
    excluded: Vec<T>,
}

pub type Ports = Filter<RangeInclusive<u16>>;
pub type Programs = Filter<String>;

impl<T> Default for Filter<T> {
    fn default() -> Self {
        Self {
            included: Vec::new(),
            excluded: Vec::new(),
        }
    }
}

impl<T> Filter<T> {
    fn from_list(list: &str, parse: fn(&str) -> Option<T>, wanted: &str) -> Result<Self, String> {
        let mut filter = Self::default();
        for word in words(list) {
            let (items, item) = match word.strip_prefix(['!', '-']) {
                Some(item) => (&mut filter.excluded, item),
                None => (&mut filter.included, word),
            };
            items.push(parse(item).ok_or_else(|| {
                format!("{word:?} is not {wanted}, with - or ! in front to exclude it")
            })?);
        }
        if words(list).any(|word| word == EVERYTHING) {
            filter.included.clear();
        }
        Ok(filter)
    }

    pub fn is_everything(&self) -> bool {
        self.included.is_empty() && self.excluded.is_empty()
    }

    fn has(&self, matches: impl Fn(&T) -> bool) -> bool {
        (self.included.is_empty() || self.included.iter().any(&matches))
            && !self.excluded.iter().any(&matches)
    }
}

impl Ports {
    pub fn parse(list: &str) -> Result<Self, String> {
        let range = |item: &str| {
            if item == EVERYTHING {
                return Some(0..=u16::MAX);
            }
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let ports = first.parse().ok()?..=last.parse().ok()?;
            Some(ports).filter(|ports| !ports.is_empty() && *ports.start() > 0)
        };
        let wanted = "a port from 1 to 65535 or a range such as 8000-8100";
        Self::from_list(list, range, wanted)
    }

    /// Whether a socket with these ports is selected.
    pub fn allows(&self, ports: &[u16]) -> bool {
        self.has(|range| ports.iter().any(|port| range.contains(port)))
    }
}

impl Programs {
    pub fn parse(list: &str) -> Result<Self, String> {
        let name = |item: &str| {
            Some(item.to_owned()).filter(|item| !item.is_empty() && !item.starts_with('-'))
        };
        Self::from_list(list, name, "a program's name, such as nginx or redis-*")
    }

    /// Whether a program with these paths is selected. A pattern with no slash matches file names.
    pub fn allows(&self, paths: &[String]) -> bool {
        self.has(|pattern| {
            let matcher = WildMatch::new_case_insensitive(pattern);
            paths.iter().any(|path| match path.rsplit_once('/') {
                Some((_, name)) if !pattern.contains('/') => matcher.matches(name),
                _ => matcher.matches(path),
            })
        })
    }
}
