//! Turns threads and addresses into the indices of a profile.

mod doubts;
mod generated;
mod interpreted;

use std::sync::Arc;

use foldhash::HashMap;

use super::{Frame, Function, Measure, Owner, Profile, Stack};
use crate::image::{Image, Images, Kernel, Module, Source};
use crate::process::{Cgroups, Mapping, Process};
use crate::record::{Event, Sample, instructions};
use crate::runtime::Place;
use crate::unwind::{End, Store, Unwound};
use doubts::Doubts;
use generated::Generated;
use interpreted::Interpreted;

const UNKNOWN: &str = "[unknown]";

/// Under these kernel functions a task gives up its address space. Its registers then point at nothing,
/// and the kernel frames are all of its stack.
const WITHOUT_USER_STACK: [&str; 2] = ["do_exit", "load_elf_binary"];

/// The image ID under which kernel addresses are cached.
const KERNEL: u32 = u32::MAX;

/// A process, and the names of a thread and of that process.
type OwnerKey = (u32, Option<Arc<str>>, Option<Arc<str>>);

/// A profile under construction, with the files that name its code.
pub struct Namer {
    pub profile: Profile,
    pub images: Images,
    pub kernel: Kernel,
    pub interpreted: Interpreted,
    cgroups: Cgroups,
    /// The last owner of a recording, which has no cgroups.
    last_owner: Option<(OwnerKey, u32)>,
    doubts: Doubts,
    generated: Generated,
    /// The frame of each image and offset.
    frames: HashMap<(u32, u64), u32>,
    /// The function at each image and offset, and whether it starts there.
    functions: HashMap<(u32, u64), (u32, bool)>,
}

impl Namer {
    pub fn new(source: Source, store: Store) -> Self {
        Self {
            profile: Profile::default(),
            kernel: Kernel::new(&source),
            interpreted: Interpreted::new(store),
            last_owner: None,
            doubts: Doubts::default(),
            generated: Generated::new(&source),
            images: Images::new(source),
            cgroups: Cgroups::default(),
            frames: HashMap::default(),
            functions: HashMap::default(),
        }
    }

    /// Hands over the profile and starts another.
    pub fn take(&mut self) -> Profile {
        self.doubts.settle(&mut self.profile, unknown_frame);
        self.generated.finish(&mut self.images, &mut self.profile);
        self.forget_addresses();
        self.interpreted.forget_frames();
        self.last_owner = None;
        std::mem::take(&mut self.profile)
    }

    /// Lets go of the JIT files of processes that are gone, after a last look at them.
    pub fn sweep(&mut self) {
        self.generated.sweep(&mut self.images, &mut self.profile);
    }

    /// Empties the caches that are keyed by image ID.
    pub fn forget_addresses(&mut self) {
        self.frames.clear();
        self.functions.clear();
    }

    /// Takes code that the kernel added or removed.
    pub fn kernel_symbol(&mut self, range: std::ops::Range<u64>, name: Option<&[u8]>) {
        self.frames
            .retain(|&(image, address), _| image != KERNEL || !range.contains(&address));
        self.kernel.set_symbol(range, name);
    }

    pub fn owner(
        &mut self,
        pid: u32,
        process: &Process,
        comm: Option<Arc<str>>,
        (cgroup_id, uid): (Option<u64>, Option<u32>),
    ) -> u32 {
        // Samples come in runs of one thread, and comparing is far cheaper than building and hashing.
        let key = (pid, comm, process.name.clone());
        if let Some((_, owner)) = self
            .last_owner
            .as_ref()
            .filter(|(last, _)| *last == key && cgroup_id.is_none())
        {
            return *owner;
        }
        let comm = key.1.clone();
        let cgroup = cgroup_id.and_then(|id| self.cgroups.get(pid, id));
        let comm = comm
            .or_else(|| process.name.clone())
            .filter(|comm| !comm.is_empty())
            .unwrap_or_else(|| UNKNOWN.into());
        let workload = cgroup
            .and_then(|cgroup| cgroup.workload.clone())
            .or_else(|| process.name.clone());
        let workload = workload
            .filter(|workload| !workload.is_empty())
            .unwrap_or_else(|| comm.clone());
        let owner = Owner {
            pid,
            comm,
            workload,
            cgroup: cgroup.map(|cgroup| cgroup.path.clone()),
            process: process.name.clone().unwrap_or_default(),
            labels: cgroup.map_or_else(Arc::default, |cgroup| cgroup.labels.clone()),
            uid,
        };
        let owner = self.profile.owners.insert_full(owner).0 as u32;
        self.last_owner = cgroup_id.is_none().then_some((key, owner));
        owner
    }

    /// Names a stack. `user` is its user half.
    pub fn stack(&mut self, sample: &Sample<'_>, user: &Unwound<'_>, owner: u32) -> Stack {
        // First, since eBPF reads no frames of a runtime until this has seen its process.
        let mixed = self
            .interpreted
            .places(sample, user, &mut self.images, &mut self.profile);
        let mut frames = Vec::with_capacity(sample.kernel_stack.len() + user.frames.len());
        frames.extend(instructions(sample.kernel_stack).map(|address| self.kernel_frame(address)));
        let mut truncated = user.end != End::Root;
        let is_in = |&frame: &u32| {
            let function = self
                .profile
                .function(self.profile.frames[frame as usize].function);
            WITHOUT_USER_STACK.contains(&&**function.0)
        };
        let has_user_frames = !(truncated && frames.iter().any(is_in));
        if !has_user_frames {
            truncated = false;
        } else if let Some((places, is_cut)) = &mixed {
            truncated |= is_cut;
            frames.extend(places.iter().map(|place| match *place {
                Place::Runtime(frame) => frame,
                Place::Native(at) => {
                    self.sampled_frame(sample, user.process, user.frames[at].0, user.frames[at].1)
                }
            }));
        } else {
            for &(address, mapping) in &user.frames {
                frames.push(self.sampled_frame(sample, user.process, address, mapping));
            }
        }
        if frames.is_empty() {
            frames.push(unknown_frame(&mut self.profile));
        }
        let Event {
            name, counts_time, ..
        } = sample.event;
        let measures = &mut self.profile.measures;
        let measure = measures
            .iter()
            .position(|measure| measure.name == *name && measure.counts_time == *counts_time);
        let measure = measure.unwrap_or_else(|| {
            measures
                .insert_full(Measure {
                    name: name.clone(),
                    counts_time: *counts_time,
                })
                .0
        });
        let stack = Stack {
            measure: measure as u32,
            owner,
            frames,
            truncated,
            ..Stack::default()
        };
        if has_user_frames {
            let places = mixed.as_ref().map(|mixed| &*mixed.0);
            self.doubts.note(sample, user, places, &stack);
        }
        stack
    }

    /// The function at `offset` of an image, and whether it starts there.
    pub fn function(&mut self, image: u32, offset: u64) -> Option<(u32, bool)> {
        if let Some(&known) = self.functions.get(&(image, offset)) {
            return Some(known);
        }
        let image = self.images.get(image)?;
        let function = function_at(&self.images, image, offset);
        let found = (
            add_function(&mut self.profile, function.name, &image.module),
            function.start == Some(offset),
        );
        self.functions.insert((image.id, offset), found);
        Some(found)
    }

    /// The frame at a user address of the thread `tid`.
    pub fn mapped_frame(&mut self, tid: u32, address: u64, mapping: Option<&Mapping>) -> u32 {
        let Some(mapping) = mapping else {
            return unknown_frame(&mut self.profile);
        };
        let image = mapping.image(tid, &mut self.images);
        self.user_frame(&image, mapping.offset_of(address))
    }

    /// The same for a frame of a sample's stack, which may be in generated code.
    fn sampled_frame(
        &mut self,
        sample: &Sample<'_>,
        process: &Process,
        address: u64,
        mapping: Option<&Mapping>,
    ) -> u32 {
        let Some(mapping) = mapping else {
            return unknown_frame(&mut self.profile);
        };
        let (image, offset) = (
            mapping.image(sample.task.tid, &mut self.images),
            mapping.offset_of(address),
        );
        if !mapping.may_be_generated(&image) {
            return self.user_frame(&image, offset);
        }
        self.generated.frame(
            (sample, process, address),
            &mut self.images,
            &mut self.profile,
            |profile| add_frame(profile, image.function(offset).name, &image.module, offset),
        )
    }

    fn user_frame(&mut self, image: &Image, offset: u64) -> u32 {
        *self.frames.entry((image.id, offset)).or_insert_with(|| {
            let name = function_at(&self.images, image, offset).name;
            add_frame(&mut self.profile, name, &image.module, offset)
        })
    }

    /// A leaf that says why a thread waits.
    pub fn state_frame(&mut self, name: &str) -> u32 {
        frame_without_code(&mut self.profile, name, "[scheduler]")
    }

    pub fn kernel_frame(&mut self, address: u64) -> u32 {
        if let Some(&frame) = self.frames.get(&(KERNEL, address)) {
            return frame;
        }
        let (name, offset) = self.kernel.function(address);
        let frame = add_frame(&mut self.profile, name, &self.kernel.module, offset);
        if self.kernel.is_settled(address) {
            self.frames.insert((KERNEL, address), frame);
        }
        frame
    }
}

fn unknown_frame(profile: &mut Profile) -> u32 {
    frame_without_code(profile, UNKNOWN, UNKNOWN)
}

fn frame_without_code(profile: &mut Profile, name: &str, module: &str) -> u32 {
    let module = Module {
        path: module.into(),
        build_id: "".into(),
        is_kernel: false,
        code_offset: 0,
    };
    add_frame(profile, name.into(), &module, 0)
}

/// What was read from a file that has been overwritten may be of its new content.
fn function_at(images: &Images, image: &Image, offset: u64) -> crate::image::Function {
    let mut function = image.function(offset);
    if !images.is_unchanged(image) {
        function.name = image.module.unnamed(offset);
        function.start = None;
    }
    function
}

fn add_function(profile: &mut Profile, name: Arc<str>, module: &Module) -> u32 {
    let module = profile.modules.insert_full(module.clone()).0 as u32;
    profile
        .functions
        .insert_full(Function {
            name,
            module,
            ..Function::default()
        })
        .0 as u32
}

fn add_frame(profile: &mut Profile, name: Arc<str>, module: &Module, offset: u64) -> u32 {
    let function = add_function(profile, name, module);
    profile
        .frames
        .insert_full(Frame {
            function,
            offset,
            ..Frame::default()
        })
        .0 as u32
}
