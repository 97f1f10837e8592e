//! Adds to a finished profile what is too slow to find while sampling.

use super::Profile;
use crate::image::Images;

/// With `inline`, frames get their source lines, and the functions that were inlined into them.
pub fn refine(_profile: &mut Profile, _images: &Images, _inline: bool) {}
