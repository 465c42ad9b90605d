"""nuScenes' own classes, attributes and splits."""

CLASSES = (
    "car",
    "truck",
    "bus",
    "trailer",
    "construction_vehicle",
    "pedestrian",
    "motorcycle",
    "bicycle",
    "traffic_cone",
    "barrier",
)
UNTRACKED = ("construction_vehicle", "traffic_cone", "barrier")
BICYCLE_RACK = "static_object.bicycle_rack"

CLASS_OF_CATEGORY = {
    "vehicle.car": "car",
    "vehicle.truck": "truck",
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "vehicle.trailer": "trailer",
    "vehicle.construction": "construction_vehicle",
    "human.pedestrian.child": "pedestrian",
    "human.pedestrian.construction_worker": "pedestrian",
    "human.pedestrian.police_officer": "pedestrian",
    "human.pedestrian.adult": "pedestrian",
    "vehicle.motorcycle": "motorcycle",
    "vehicle.bicycle": "bicycle",
    "movable_object.trafficcone": "traffic_cone",
    "movable_object.barrier": "barrier",
}
# The categories that no benchmark class takes, with those of its segmentation tables.
UNSCORED = (
    *("animal", BICYCLE_RACK, "movable_object.debris", "movable_object.pushable_pullable"),
    *(f"human.pedestrian.{kind}" for kind in ("personal_mobility", "stroller", "wheelchair")),
    *("vehicle.emergency.ambulance", "vehicle.emergency.police", "vehicle.ego", "noise"),
    *(f"flat.{kind}" for kind in ("driveable_surface", "other", "sidewalk", "terrain")),
    *(f"static.{kind}" for kind in ("manmade", "other", "vegetation")),
)

ATTRIBUTES = (
    "vehicle.moving",
    "vehicle.parked",
    "vehicle.stopped",
    "pedestrian.moving",
    "pedestrian.standing",
    "pedestrian.sitting_lying_down",
    "cycle.with_rider",
    "cycle.without_rider",
)
# The attribute that each class is given when it is still, and when it is faster than MOVING.
USUAL_ATTRIBUTES = {
    **dict.fromkeys(
        ("car", "truck", "trailer", "construction_vehicle"), ("vehicle.parked", "vehicle.moving")
    ),
    "bus": ("vehicle.stopped", "vehicle.moving"),
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
    **dict.fromkeys(("motorcycle", "bicycle"), ("cycle.without_rider", "cycle.with_rider")),
}
MOVING = 0.2  # metres a second


def _scenes(numbers: str) -> tuple[str, ...]:
    spans = ([int(end) for end in span.split("-")] for span in numbers.split())
    return tuple(f"scene-{n:04d}" for span in spans for n in range(span[0], span[-1] + 1))


SPLITS = {
    "train_detect": _scenes(
        "1-2 41-76 161-168 170-176 190-196 199-200 202-204 206-214 254-264 283-306 315-318 321 "
        "323-324 347-375 382 420-439 457-459 461-465 467-469 471-472 474-480 566 568 570-578 580 "
        "582-583 665-679 681 683-689 739-741 744 746-747 749-752 757-765 767-769 868-873 875-878 "
        "880 882-903 945 947 949 952-953 955-961 975-984 988-991 1011-1025 1074-1102 1104-1105"
    ),
    "train_track": _scenes(
        "4-11 19-34 120-135 138-139 149-152 154-155 157-160 177-185 187-188 218-220 222 224-253 "
        "328 376-381 383-386 388-403 405-408 410-419 440-456 499-502 504-515 517-518 525-539 "
        "541-546 584-600 639-664 695-698 700-701 703-719 726-728 730-731 733-738 786-787 789-792 "
        "803-806 808-813 815-817 819-822 847-856 858 860-866 992 994-1010 1044-1058 1106-1110"
    ),
    "val": _scenes(
        "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 "
        "632-638 770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 "
        "1059-1073"
    ),
    "test": _scenes(
        "77-91 111-119 140 142-148 265-266 279-282 307-314 333-343 481-498 547-551 601-604 "
        "606-624 827-831 833-842 844-846 932-933 935-943 1026-1043"
    ),
    "mini_train": _scenes("61 553 655 757 796 1077 1094 1100"),
    "mini_val": _scenes("103 916"),
}
SPLITS["train"] = tuple(sorted(SPLITS["train_detect"] + SPLITS["train_track"]))
